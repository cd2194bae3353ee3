#!/usr/bin/env bash
# Installs the last commit as a user would, from a folder, a wheel and a git URL, and runs the command.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

git clone --quiet "$checkout" clone
"${PYTHON:-python3}" -m venv venv
pip=(venv/bin/pip --quiet)
"${pip[@]}" wheel --no-deps --wheel-dir dist ./clone
for source in ./clone dist/*.whl "git+file://$scratch/clone"; do
  echo "Installing $source"
  "${pip[@]}" install -c clone/constraints.txt "$source"
  venv/bin/memmap-rpc doctor
  venv/bin/memmap-rpc bench
  "${pip[@]}" uninstall --yes memmap_rpc
done
