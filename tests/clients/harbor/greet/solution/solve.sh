#!/bin/bash
set -e
echo "$(id -un) $GREETING" >greeting
