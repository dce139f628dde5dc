"""Random generators. A task has its own stream of a global one, so those cases count the distinct numbers."""

import random

import numpy as np

VARIANTS = "script/callable", "module/callable", "unimportable/callable"
GENERATOR = np.random.default_rng(0)
PYTHON_GENERATOR = random.Random(0)


def case_global_generators_do_not_repeat(call):
    def draw_numbers():
        return GENERATOR.random(), PYTHON_GENERATOR.random(), random.random(), np.random.random()

    return len({number for _ in range(3) for number in call(draw_numbers)})


def case_spawned_generators_do_not_repeat(call):
    return len({call(lambda: GENERATOR.spawn(1)[0].random()) for _ in range(3)})


def case_generator_argument_is_copied(call):
    return call(lambda first, second: (first.random(), second.random()), np.random.default_rng(1), random.Random(1))


def case_seeding_inside_task():
    random.seed(3)
    np.random.seed(3)
    PYTHON_GENERATOR.seed(3)
    return random.random(), np.random.random(), PYTHON_GENERATOR.random()


class Simulator:
    generator = np.random.default_rng(0)

    def draw(self):
        return self.generator.random()


def draw_with_default(generator=np.random.default_rng(1)):  # noqa: B008
    return generator.random()


def case_indirect_generators_do_not_repeat(call):
    functions = Simulator().draw, draw_with_default
    return [len({call(function) for _ in range(3)}) for function in functions]


def case_captured_generator_does_not_repeat(call):
    generator = np.random.default_rng(2)
    return len({call(lambda: generator.random()) for _ in range(3)})


def case_global_generator_as_argument(call):
    return call(lambda generator: generator.random(), SEEDED_GENERATOR)


SEEDED_GENERATOR = np.random.default_rng(4)
SEED_SEQUENCE = np.random.SeedSequence(5)


def case_global_seed_sequence_does_not_repeat(call):
    return len({call(lambda: np.random.default_rng(SEED_SEQUENCE.spawn(1)[0]).random()) for _ in range(3)})
