"""The `dvc` command, for when AWS_CONFIG_FILE is /dev/null.

dvc-s3 reads that file itself, and fails on one that is not a regular file. Here its `_load_aws_config_file` returns no
settings, as it does when the file is empty. Nothing else about DVC changes.
"""

import sys

from dvc.cli import main
from dvc_s3 import S3FileSystem

if __name__ == "__main__":
    S3FileSystem._load_aws_config_file = lambda self, profile: {}
    sys.exit(main())
