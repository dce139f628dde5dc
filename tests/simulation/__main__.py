"""`python -m tests.simulation FIRST_SEED COUNT` runs COUNT seeds. With COUNT 1, it prints a message trace."""

import sys
import traceback

from tests.simulation.world import World

first_seed, seed_count = map(int, sys.argv[1:])
failed_seeds = []
for seed in range(first_seed, first_seed + seed_count):
    try:
        World(seed, print if seed_count == 1 else None).run()
    except Exception:
        failed_seeds.append(seed)
        print(f"seed {seed}: {traceback.format_exc(limit=-1 if seed_count > 1 else None)}", flush=True)
print(f"{seed_count - len(failed_seeds)} passed, {len(failed_seeds)} failed")
sys.exit(bool(failed_seeds))
