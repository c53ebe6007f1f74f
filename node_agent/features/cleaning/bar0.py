"""A program that prints words of a card's BAR0: `bar0.py FILE OFFSET:WANTED:SECONDS...`.

It is a process of its own, since reading a mapped device that has just left the bus ends in SIGBUS.
"""

import mmap
import os
import sys
import time


def main(path: str, *registers: str) -> None:
    with mmap.mmap(os.open(path, os.O_RDONLY), 0, prot=mmap.PROT_READ) as mapped:
        words = memoryview(mapped).cast("I")  # The card answers only aligned reads of 32 bits.
        for register in registers:
            offset, wanted, seconds = map(int, register.split(":"))
            deadline = time.monotonic() + seconds
            while (word := words[offset // 4]) != wanted and time.monotonic() < deadline:
                time.sleep(0.02)
            print(word)
        words.release()


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except (OSError, ValueError, IndexError, TypeError) as error:
        sys.exit(str(error))
