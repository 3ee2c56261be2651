#!/bin/sh
# Makes .venv-peers, the environment of the libraries that the benchmarks compare against. Safe to run again.
set -eu
cd "$(dirname "$0")/../.."

requirements=benchmarks/peers/requirements.txt
installed=.venv-peers/installed-requirements.txt

cmp -s "$requirements" "$installed" && exit 0
[ -x .venv-peers/bin/python ] || "${PYTHON:-python3}" -m venv .venv-peers
.venv-peers/bin/python -m pip install --quiet --requirement "$requirements"
cp "$requirements" "$installed"
