#!/usr/bin/env bash
# Installs the lowest versions that pyproject.toml allows, and serves a tool call with them:
# once from child processes, and once through Ray under `uv run`. It needs uv, and takes a model.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
folder=$(mktemp -d)
server=
trap 'kill $server 2>/dev/null && wait; rm -rf "$folder"' EXIT
cd "$folder"

cat >pyproject.toml <<END
[project]
name = "floors"
version = "0"
requires-python = ">=3.11"
END
uv venv --quiet --python "${PYTHON:-3.11}"
uv pip install --quiet --resolution lowest-direct --requirements "$root/pyproject.toml" --extra ray
uv pip install --quiet --no-deps "$root"

serve_a_call() {
  "$@" --port 0 --kv-tokens 2048 2>log &
  server=$!
  until url=$(grep -oP 'ready at \K\S+' log); do
    kill -0 "$server" 2>/dev/null || { cat log; exit 1; }
    sleep 1
  done
  curl --silent --fail-with-body --noproxy '*' "$url/openapi.json" >/dev/null
  curl --silent --fail-with-body --noproxy '*' "$url/v1/chat/completions" --data '{
    "messages": [{"role": "user", "content": "What time is it?"}], "tool_choice": "required",
    "tools": [{"type": "function", "function": {"name": "clock", "strict": true}}]}' | tee reply
  echo
  grep -q '"finish_reason":"tool_calls"' reply
  kill "$server"
  wait "$server"
}

.venv/bin/pdloop serve --help >/dev/null
serve_a_call .venv/bin/pdloop serve "$@"
serve_a_call uv run --no-sync pdloop serve "$@" --ray local
echo "The lowest versions work."
