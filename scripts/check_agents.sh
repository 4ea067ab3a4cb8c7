#!/usr/bin/env bash
# Installs Claude Code, Codex, opencode and the Vercel AI SDK from npm into .venv/agents, and runs
# the recipes of docs/coding-agents.md. It needs Node.js 22 and the right to make network namespaces.
set -euo pipefail
source "$(dirname "$0")/setup.sh" dev
packages=$root/.venv/agents
if ! cmp --silent "$root/scripts/agents/package.json" "$packages/installed.json"; then
  mkdir -p "$packages"
  cp "$root/scripts/agents/package.json" "$packages"
  npm install --prefix "$packages" --engine-strict --no-audit --no-fund >&2
  cp "$packages/package.json" "$packages/installed.json"
fi
PYTHONPATH=$root exec "$root/.venv/bin/python" -P -m scripts.agents.check \
  --packages "$packages/node_modules" "$@"
