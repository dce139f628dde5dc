from tests.butler.harnesses._batch import FakeBatchHarness
from tests.servers.batch.lsf import Lsf


class LsfHarness(FakeBatchHarness):
    system_type = Lsf
    rejection_message = "absent: No such queue"
    pending_message = Lsf.pending_reason

    def get_pool_settings(self):
        return {"backend": "lsf"}


HARNESS = LsfHarness
