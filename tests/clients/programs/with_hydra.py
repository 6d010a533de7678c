import os
from pathlib import Path

import hydra


@hydra.main(version_base=None, config_path=None)
def main(config):
    Path(f"share-{config.x}").write_text(f"{12 // config.x} {os.environ['SLURM_ARRAY_TASK_ID']}")


if __name__ == "__main__":
    main()
