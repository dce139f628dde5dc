"""pickle, threads and child processes inside a task."""

import concurrent.futures
import dataclasses
import multiprocessing
import pickle

lazy from joblib.externals import loky  # so that a spawned process need not import it

VARIANTS = "script/callable", "module/callable"
OFFSET = 10


@dataclasses.dataclass
class Sample:
    value: int


def shift_sample(sample):
    return Sample(sample.value + OFFSET)


def case_pickle_round_trip():
    function, sample = pickle.loads(pickle.dumps((shift_sample, Sample(1))))
    return function is shift_sample, function(sample) == Sample(11)


class Checkpoint:
    pass


def case_pickle_from_client(call):
    return call(lambda data: type(pickle.loads(data)).__name__, pickle.dumps(Checkpoint()))


def case_threads():
    with concurrent.futures.ThreadPoolExecutor(1) as executor:
        return executor.submit(shift_sample, Sample(1)).result()


def shift_in_process(start_method):
    context = multiprocessing.get_context(start_method)
    with concurrent.futures.ProcessPoolExecutor(1, context) as executor:
        return executor.submit(shift_sample, Sample(1)).result() == Sample(11)


def case_fork(call):
    return call(shift_in_process, "fork")


def case_spawn(call):
    return call(shift_in_process, "spawn")


def case_forkserver(call):
    return call(shift_in_process, "forkserver")


def case_loky():
    with loky.ProcessPoolExecutor(1) as executor:
        return executor.submit(shift_sample, Sample(1)).result() == Sample(11)


class Epoch:
    epoch = 3


def case_pickle_of_class_that_no_code_names(call):
    return call(lambda checkpoint: len(__import__("pickle").dumps(checkpoint)) > 0, Epoch())
