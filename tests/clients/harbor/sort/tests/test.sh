#!/bin/bash
reward=0
if [[ $(cat /app/sorted) == $'3\n20\n100' ]]; then
    reward=1
fi
echo "$reward" >/logs/verifier/reward.txt
