"""Fakes of the commands of IBM Spectrum LSF."""

import re
import signal
from fnmatch import fnmatchcase

from tests.servers.batch.jobs import QUEUES, BatchSystem, CommandError, Job, parse_directives

VALUE_PATTERNS = {
    "-n": r"\d+",
    "-R": r"( ?(span|rusage|select)\[[^]]+\])+",
    "-M": r"\d+([KMGT]B?)?",
    "-gpu": r"num=\d+(/task|/host)?(:.+)?",
    "-W": r"(\d+:)?\d+",
    **dict.fromkeys(["-q", "-P", "-o", "-J", "-G"], ".+"),
}


class Lsf(BatchSystem):
    """Behaves as with LSB_BJOBS_CONSISTENT_EXIT_CODE=Y: bjobs fails if it finds no unfinished job."""

    commands = ("bsub", "bjobs", "bkill")
    pending_reason = "Not enough job slot(s): 12 hosts;"

    def get_outage_result(self, command):
        return 255, "", "LSF is down. Please wait ...\n"

    def bsub(self, arguments, script, environment):
        options = {}
        remaining_arguments = iter([*parse_directives(script, "#BSUB"), *arguments])
        for name in remaining_arguments:
            options[name] = "" if name == "-rn" else next(remaining_arguments)
            if not re.fullmatch(VALUE_PATTERNS.get(name, ""), options[name]):
                raise CommandError(255, "", f"{options[name]}: Bad argument for option {name}. Job not submitted.\n")
        queue = options.get("-q")
        if queue not in QUEUES:
            raise CommandError(255, "", f"{queue}: No such queue. Job not submitted.\n")
        job = Job(str(len(self.jobs) + 101), options["-J"], arguments, script, environment)
        self.add_job(job, queue)
        destination = f"queue <{queue}>" if queue else "default queue <normal>"
        return f"Memory reservation is (MB): 2048\nJob <{job.id}> is submitted to {destination}.\n"

    def bjobs(self, arguments):
        pattern, layout = (arguments[arguments.index(option) + 1] for option in ("-J", "-o"))
        names, delimiter = re.fullmatch(r"(.+) delimiter='(.)'", layout).groups()
        jobs = [job for job in self.jobs.values() if fnmatchcase(job.name, pattern)]
        jobs = [job for job in jobs if "-a" in arguments or not job.is_finished]
        if not jobs:
            raise CommandError(255, "", f"Job <{pattern}> is not found\n")
        rows = [] if "-noheader" in arguments else [names.upper().split()]
        rows += [[str(fields[name] or "-") for name in names.split()] for fields in map(self.get_fields, jobs)]
        listing = "".join(delimiter.join(row) + "\n" for row in rows)
        if all(job.is_finished for job in jobs):
            raise CommandError(255, listing, "")
        return listing

    def bkill(self, arguments):
        (job_id,) = arguments
        if job_id not in self.jobs:
            raise CommandError(255, "", f"Job <{job_id}>: No matching job found\n")
        if self.jobs[job_id].is_finished:
            raise CommandError(255, "", f"Job <{job_id}>: Job has already finished\n")
        self.cancel(self.jobs[job_id], signal.SIGINT)
        return f"Job <{job_id}> is being terminated\n"

    def get_fields(self, job):
        is_finished, status = job.is_finished, job.exit_status
        unfinished_state = "RUN" if job.process else "PEND"
        state = ("DONE" if status == 0 and not job.is_cancelled else "EXIT") if is_finished else unfinished_state
        return {
            "jobid": job.id,
            "job_name": job.name,
            "stat": state,
            "exit_code": status and (status if status > 0 else 128 - status),
            "exit_reason": state == "EXIT" and job.is_cancelled and "TERM_OWNER: job killed by owner",
            "pend_reason": state == "PEND" and self.pending_reason,
        }
