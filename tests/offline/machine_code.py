"""Reads what ptxas made of a kernel."""

import re
import subprocess
import tempfile

from triton import knobs

INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\d\s+)?(\S+) (.*);")


def disassembled(binary):
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary.asm["cubin"])
        file.flush()
        return subprocess.check_output([knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)


def unset_descriptors(sass):
    """The wgmma instructions whose descriptors come from a uniform register that nothing before them has set."""
    known, found = set(), []
    for opcode, operands in INSTRUCTION.findall(sass):
        if descriptor := re.search(r"gdesc\[UR(\d+)\]", operands):
            if not {int(descriptor[1]) + 2, int(descriptor[1]) + 3} <= known:
                found.append(f"{opcode} {operands}")
        elif target := re.match(r"(?:U?P\w, )?UR(\d+)(.*)", operands):
            width = 4 if ".128" in opcode else 2 if re.search(r"\.(64|WIDE)", opcode) else 1
            written = set(range(int(target[1]), int(target[1]) + width))
            is_known = {int(number) for number in re.findall(r"UR(\d+)", target[2])} <= known
            known = known | written if is_known else known - written
    return found
