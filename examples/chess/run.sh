#!/usr/bin/env bash
# Trains two small chess models and compares them on held-out games. Run it in an empty folder:
#   run.sh GAMES.pgn [SHORT_STEPS LONG_STEPS]
set -euo pipefail
games=${1:?Name a PGN file, or a folder of them}
here=$(dirname "$0")

# A hash of the moves decides each game's side, so equal games never land on both.
artstore slice "$games" --damaged skip --validation 0.1 --split train --name train
artstore slice "$games" --damaged skip --validation 0.1 --split validation --name validation

python "$here/train.py" train "${2:-60}" short.pt
python "$here/train.py" train "${3:-600}" long.pt
artstore add short.pt --name short --parent train
artstore add long.pt --name long --parent train

cp "$here/artstore.toml" chess.toml
artstore prepare chess.toml
artstore approve chess.spec.json --yes
artstore eval chess.spec.json
