"""Ten minutes of training at the default checkpoint interval: memory, and the cost of saving.

The cost is an upper bound. Each save is timed to its end, as if none of it ran in the background.
"""

import sys
import tempfile
import time

import psutil

import jaxrl_e2e as rl
from jaxrl_e2e.storage.saver import Saver


def main():
    minutes, saves, memory = float(sys.argv[1]) if sys.argv[1:] else 10.0, [], {}
    save, began = Saver.save, time.monotonic()

    def timed_save(self, *arguments):
        start = time.perf_counter()
        save(self, *arguments)
        self.wait()
        saves.append(time.perf_counter() - start)

    def note_memory(rows):
        memory[int(time.monotonic() - began) // 60] = psutil.Process().memory_info().rss / 1e6

    Saver.save = timed_save
    with tempfile.TemporaryDirectory() as folder:
        flags = dict(
            num_seeds=8, total_steps="10B", log_every="20k", max_minutes=minutes, quiet=True
        )
        summary = rl.train("CartPole-v1", run_dir=folder, callback=note_memory, **flags).summary
    share = sum(saves) / summary["seconds"]
    print(f"{len(saves)} saves took {sum(saves):.2f} s: {share:.2%} of the run.")
    print("Resident MB by minute:", " ".join(f"{size:.0f}" for size in memory.values()))


if __name__ == "__main__":
    main()
