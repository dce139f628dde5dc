from tests.butler.clouds.ec2 import Ec2, run_moto
from tests.butler.harnesses._cloud import CloudHarness


class Ec2Harness(CloudHarness):
    run_shared_server = staticmethod(run_moto)

    def make_cloud(self):
        return Ec2(self.server)


HARNESS = Ec2Harness
