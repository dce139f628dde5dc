from tests.butler.clouds.azure import Azure
from tests.butler.harnesses._cloud import CloudHarness


class AzureHarness(CloudHarness):
    def make_cloud(self):
        return Azure(self.directory)


HARNESS = AzureHarness
