"""A reward for measuring speed. It differs within every group, so that no work is skipped."""

import zlib


def of_ids(ids):
    return zlib.crc32(repr(list(ids)).encode()) / 2**32


def reward(sample):
    return of_ids(sample.tokens)
