"""Reads a Request from standard input, and prints the Findings on its last line."""

import json
import sys
from dataclasses import asdict

import torch

from kgen.serving.probe.process import Request
from kgen.serving.probe.running import probe

if __name__ == "__main__":
    torch.set_num_threads(1)  # its operations are too small to share
    print("\n" + json.dumps(asdict(probe(Request(**json.load(sys.stdin))))))
