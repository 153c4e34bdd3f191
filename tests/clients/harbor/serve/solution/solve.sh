#!/bin/bash
set -e
wget -qO /app/answer 127.0.0.1:8080/secret
