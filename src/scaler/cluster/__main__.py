"""Usage: python -m scaler.cluster CONTROL_DESCRIPTOR LISTENER_DESCRIPTOR"""

import gc
import os

lazy from scaler.cluster.main import main

if __name__ == "__main__":
    gc.disable()  # collections would take a tenth of the import time; `main` enables them again
    main()
    os._exit(0)  # the owner is waiting, and nothing needs finalizing
