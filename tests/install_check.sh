#!/usr/bin/env bash
# Installs the last commit as a user would, from a wheel, an sdist and a git URL. Each time, it runs
# the doctor and the reference program, outside the checkout.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

git clone --quiet "$checkout" clone
cp clone/examples/inplace.py .
"${PYTHON:-python3}" -m venv venv
pip=(venv/bin/pip --quiet)
"${pip[@]}" install build
venv/bin/python -m build --outdir dist clone >build.log || { cat build.log; exit 1; }
for source in dist/*.whl dist/*.tar.gz "git+file://$scratch/clone"; do
  echo "Installing $source"
  "${pip[@]}" install -c clone/constraints.txt "$source"
  venv/bin/memmap-rpc doctor
  venv/bin/python inplace.py
  "${pip[@]}" uninstall --yes memmap_rpc
done
