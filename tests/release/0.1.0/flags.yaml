setup: [-h, --yes, -y, --quick, --profile=, --minutes=, --theme=, --config=, --model=, --context=, --kv-type=,
  --threads=]
serve: [-h, --config=, --model=, --host=, --port=, --slots=, --context=, --pool=, --kv-type=, --threads=,
  --batching=]
ask: [-h, --system=, --class=, --max-tokens=, --json, --config=, --host=, --port=, --url=, --api-key=]
key add: [-h, --class=, --highest-class=, --weight=, --max-concurrent=, --admin, --front-end, --json,
  --config=]
key list: [-h, --all, --json, --config=]
key revoke: [-h, --config=]
connect: [-h, --new-key, --container, --json, --config=, --host=, --port=, --url=, --api-key=]
top: [-h, --interval=, --theme=, --config=, --host=, --port=, --url=, --api-key=]
status: [-h, --json, --config=, --host=, --port=, --url=, --api-key=]
doctor: [-h, --hours=, --json, --config=, --model=, --host=, --port=, --slots=, --context=, --pool=, --kv-type=,
  --threads=, --batching=, --url=, --api-key=]
service print: [-h, --user, --config=]
service install: [-h, --user, --config=, --dry-run]
service uninstall: [-h, --user, --dry-run]
service check: [-h, --config=]
estimate: [-h, --vram=, --headroom=, --layers=, --kv-heads=, --head-dim=, --weights=, --list, --json,
  --config=, --model=, --slots=, --context=, --pool=, --kv-type=, --threads=, --batching=]
replay: [-h, --workload=, --arrivals=, --rate=, --profile=, --levels=, --all-levels, --quick, --minutes=,
  --timeout=, --report=, --raw=, --json, --config=, --model=, --slots=, --context=, --pool=, --kv-type=,
  --threads=, --url=, --api-key=]
simulate: [-h, --slots=, --json]
