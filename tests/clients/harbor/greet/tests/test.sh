#!/bin/bash
reward=0
if [[ $(cat /home/worker/greeting) == "worker hello there" && -z ${TOKEN:-} ]]; then
    reward=1
fi
echo "$reward" >/logs/verifier/reward.txt
