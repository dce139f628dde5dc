from tests.butler.harnesses._batch import FakeBatchHarness
from tests.servers.batch.pbs import PbsPro


class PbsHarness(FakeBatchHarness):
    system_type = PbsPro
    rejection_message = "qsub: Unknown queue"
    pending_message = PbsPro.waiting_comment

    def get_pool_settings(self):
        return {"backend": "pbs"}


HARNESS = PbsHarness
