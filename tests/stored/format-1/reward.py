import os
import time


def varied(sample):
    while sample.row["number"] == 6 and os.getenv("HOLD_ROW_6"):
        time.sleep(0.02)
    return sum(sample.tokens) % 7
