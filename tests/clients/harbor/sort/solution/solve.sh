#!/bin/bash
set -e
sort -n numbers >sorted
