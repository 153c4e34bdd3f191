#!/bin/bash
reward=0
if [[ -s /app/answer ]] && cmp /app/answer /srv/secret; then
    reward=1
fi
echo "$reward" >/logs/verifier/reward.txt
