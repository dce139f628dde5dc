"""Fakes of the commands of PBS Professional and of Torque."""

import getopt
import os
import pwd
import re
import signal

from tests.servers.batch.jobs import QUEUES, BatchSystem, CommandError, Job, parse_directives

USER = pwd.getpwuid(os.getuid()).pw_name
WALL_TIME = r"walltime=\d+:[0-5]\d:[0-5]\d"


class PbsPro(BatchSystem):
    """Keeps no job history, which is the default. A command's exit status is the server's error number modulo 256."""

    commands = ("qsub", "qselect", "qstat", "qdel")
    resources = rf"select=1(:\w+=[\w.]+)+|{WALL_TIME}"
    waiting_comment = "Not Running: Insufficient amount of resource: ncpus (R: 1 A: 0 T: 512)"
    unknown_queue = 15018 % 256, "", "qsub: Unknown queue\n"
    unknown_job = "qdel: Unknown Job Id {}\n"

    def get_outage_result(self, command):
        return 255, "", f"Connection refused\n{command}: cannot connect to server head (errno=15010)\n"

    def qsub(self, arguments, script, environment):
        try:
            pairs, () = getopt.getopt([*parse_directives(script, "#PBS"), *arguments], "fVv:l:q:A:m:r:j:o:N:P:W:")
        except getopt.GetoptError as error:
            raise CommandError(2, "", f"qsub: invalid option -- '{error.opt}'\n") from None
        options = dict(pairs)
        if not all(re.fullmatch(self.resources, value) for name, value in pairs if name == "-l"):
            raise CommandError(15014 % 256, "", "qsub: Illegal attribute or resource value\n")
        if options.get("-q") not in QUEUES:
            raise CommandError(*self.unknown_queue)
        # A job inherits only the variables that it requests.
        requested_names = options.get("-v", "").encode().split(b",")
        inherited = {name: value for name, value in environment.items() if "-V" in options or name in requested_names}
        environment = {b"PATH": os.defpath.encode()} | inherited
        job = Job(f"{len(self.jobs) + 1}.head.example", options.get("-N", "STDIN"), arguments, script, environment)
        self.add_job(job, options.get("-q"))
        return job.id + "\n"

    def qselect(self, arguments):
        is_owner = dict(getopt.getopt(arguments, "u:q:")[0])["-u"] == USER
        return "".join(f"{job.id}\n" for job in self.jobs.values() if is_owner and self.is_listed(job))

    def qstat(self, arguments):
        option, *job_ids = arguments
        assert option == "-f"
        known = [job_id for job_id in job_ids if job_id in self.jobs and self.is_listed(self.jobs[job_id])]
        listing = "".join(self.format_job(self.jobs[job_id]) for job_id in known)
        if unknown := [job_id for job_id in job_ids if job_id not in known]:
            error_messages = "".join(f"qstat: Unknown Job Id {job_id}\n" for job_id in unknown)
            raise CommandError(15001 % 256, listing, error_messages)
        return listing

    def qdel(self, arguments):
        (job_id,) = arguments
        if job_id not in self.jobs or not self.is_listed(self.jobs[job_id]):
            raise CommandError(15001 % 256, "", self.unknown_job.format(job_id))
        if self.jobs[job_id].is_finished:
            error_message = f"qdel: Request invalid for state of job MSG=invalid state for job - COMPLETE {job_id}\n"
            raise CommandError(15018 % 256, "", error_message)
        self.cancel(self.jobs[job_id], signal.SIGTERM)
        return ""

    def is_listed(self, job):
        return not job.is_finished

    def get_attributes(self, job):
        attributes = {"Job_Name": job.name, "Job_Owner": f"{USER}@login.example", "queue": "compute"}
        attributes |= {"job_state": "R"} if job.process else {"job_state": "Q", "comment": self.waiting_comment}
        return attributes | {"Submit_arguments": " ".join(job.arguments)}

    def format_job(self, job):
        """Format `job` as `qstat -f` does: a long line continues after a newline and a tab."""
        lines = [f"    {name} = {value}" for name, value in self.get_attributes(job).items()]
        folded = ["\n\t".join(re.findall(".{1,78}", line)) for line in lines]
        return "\n".join([f"Job Id: {job.id}", *folded, "", ""])


class Torque(PbsPro):
    """Keeps completed jobs in its listing."""

    resources = rf"nodes=1:ppn=\d+(:gpus=\d+)?(:\w+)*|mem=\d+[mg]b|{WALL_TIME}"
    waiting_comment = "Not Running: Not enough of the right type of nodes are available"
    unknown_queue = 15020 % 256, "", "qsub: submit error (Unknown queue MSG=cannot locate queue)\n"
    unknown_job = "qdel: nonexistent job id: {}\n"

    def is_listed(self, job):
        return True

    def get_attributes(self, job):
        attributes = super().get_attributes(job)
        if job.is_finished:
            attributes["job_state"] = "C"
        if (status := job.exit_status) is not None:
            attributes["exit_status"] = status if status >= 0 else 256 - status
        return attributes
