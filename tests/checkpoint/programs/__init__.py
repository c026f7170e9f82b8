"""Programs that need processes of their own. Each imports once, and forks before JAX or TensorStore starts."""

import multiprocessing

FORK = multiprocessing.get_context("fork")


def run(*calls):
    """Runs each `(function, *arguments)` in a new process, all at once. If one fails, so does this."""
    processes = [FORK.Process(target=function, args=arguments) for function, *arguments in calls]
    for process in processes:
        process.start()
    try:
        for process in processes:
            process.join(300)
            assert process.exitcode == 0, f"a process ended with {process.exitcode}"
    finally:
        for process in processes:
            process.kill()
