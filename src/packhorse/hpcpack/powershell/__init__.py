"""HPC Pack's cmdlets. The module in Packhorse/ only binds parameters and carries them here."""

import os

MANIFEST = os.path.join(os.path.dirname(os.path.abspath(__file__)), "Packhorse", "Packhorse.psd1")
