from tests.butler.harnesses._batch import FakeBatchHarness
from tests.servers.batch.pbs import Torque


class TorqueHarness(FakeBatchHarness):
    system_type = Torque
    rejection_message = "cannot locate queue"
    pending_message = Torque.waiting_comment

    def get_pool_settings(self):
        return {"backend": "pbs", "dialect": "torque"}


HARNESS = TorqueHarness
