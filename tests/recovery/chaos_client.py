"""The program that `chaos` runs. For each line that it reads, it does one round of work and checks every result."""

import random
import sys
import time
import warnings
import zlib

from scaler import Client, TaskWaitingWarning

MAP_TASK_COUNT, LEAF_COUNT, CHAIN_LENGTH, CHILD_COUNT = 8000, 1024, 8, 20
TASKS_PER_ROUND = MAP_TASK_COUNT + 2 * LEAF_COUNT - 1 + CHAIN_LENGTH + 1 + CHILD_COUNT + 2
CHAIN_TASK_SECONDS = 0.05  # makes each round last until its fault is injected
OBJECT_SIZES = (10_000, 300_000, 3_000_000, 20_000_000)


def hash_pair(left, right):
    """Combine `left` and `right` so that a swapped, stale or repeated input changes the result."""
    return (left * 1_000_003 + right * 7919 + 1) % (2**61 - 1)


def reduce_tree(apply, seed):
    level = [apply(hash_pair, seed, leaf) for leaf in range(LEAF_COUNT)]
    while len(level) > 1:
        level = [apply(hash_pair, *level[index : index + 2]) for index in range(0, len(level), 2)]
    return level[0]


def rotate_bytes(data, seconds):
    time.sleep(seconds)
    return data[1001:] + data[:1001]


def run_parent(seed, data):
    with Client() as client:
        return client.map(hash_pair, [seed] * CHILD_COUNT, range(CHILD_COUNT)), client.submit(
            rotate_bytes, data, CHAIN_TASK_SECONDS
        )


def check_equal(description, actual, expected):
    if actual != expected:
        sys.exit(f"wrong result of {description}")


def run_round(client, seed):
    rng = random.Random(seed)
    data = rng.randbytes(rng.choice(OBJECT_SIZES))
    chain_tail = client.send_object(data)
    nested = client.submit(run_parent, seed, chain_tail)
    for _ in range(CHAIN_LENGTH):
        chain_tail = client.submit(rotate_bytes, chain_tail, CHAIN_TASK_SECONDS)
    checksum = client.submit(zlib.crc32, chain_tail)
    root = reduce_tree(client.submit, seed)
    print("under way", flush=True)

    check_equal(
        "the map",
        client.map(hash_pair, [seed] * MAP_TASK_COUNT, range(MAP_TASK_COUNT)),
        [hash_pair(seed, x) for x in range(MAP_TASK_COUNT)],
    )
    check_equal("the tree", root.result(), reduce_tree(lambda function, *arguments: function(*arguments), seed))
    mixed, child = nested.result()
    check_equal(
        "the nested tasks",
        (mixed, child.result()),
        ([hash_pair(seed, x) for x in range(CHILD_COUNT)], rotate_bytes(data, 0)),
    )
    for _ in range(CHAIN_LENGTH):
        data = rotate_bytes(data, 0)
    check_equal("the chain", (chain_tail.result(), checksum.result()), (data, zlib.crc32(data)))
    print("correct", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore", TaskWaitingWarning)
    with Client(sys.argv[1]) as client:
        for line in sys.stdin:
            run_round(client, int(line))
