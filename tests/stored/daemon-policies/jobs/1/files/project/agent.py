import asyncio
import itertools
import os

arrivals = itertools.count()


async def play(episode, style):
    answer = await episode.generate()
    verdict = await episode.generate(f"z {answer.text}", policy="checker")
    is_held = os.getenv("HOLD_ROW_6") and episode.row["number"] == 6 and next(arrivals)
    while is_held:
        await asyncio.sleep(0.02)
    return {"reward": sum(answer.tokens) % 7, "checker": sum(verdict.tokens) % 5 + len(style)}
