"""Lightning's cluster environments, which say what rank a launcher has given this process."""

import os

from lightning.fabric.plugins.environments import LightningEnvironment, SLURMEnvironment, TorchElasticEnvironment

from specdec.cluster.ranks import Ranks
from specdec.errors import SpecDecError


class Torchrun(TorchElasticEnvironment):
    """torchrun, or any launcher that sets RANK and WORLD_SIZE as it does."""

    @staticmethod
    def detect() -> bool:
        return "RANK" in os.environ and int(os.environ.get("WORLD_SIZE") or 1) > 1

    def ranks(self, per_node: int | None) -> Ranks:
        """`per_node` is the config's, for a launcher that does not say how many ranks share a node."""
        rank, size = self.global_rank(), self.world_size()
        per_node = int(os.environ.get("LOCAL_WORLD_SIZE") or per_node or 0)
        local = self.local_rank() if "LOCAL_RANK" in os.environ else rank % (per_node or size)
        per_node = max(per_node, local + 1)  # there may be more, which `Ranks.counted` finds once they have met
        return Ranks(rank, size, per_node, local_rank=local, node=rank // per_node)


class Srun(SLURMEnvironment):
    """The tasks that one `srun` has started, which SLURM calls a step.

    Lightning's class reads the variables of the whole job. A batch script has those too, though it is one process.
    """

    def __init__(self) -> None:  # Lightning's refuses --ntasks without --ntasks-per-node
        self.auto_requeue = False

    @staticmethod
    def detect() -> bool:
        # `srun --ntasks=8 --pty bash` is a step too, but a command typed there runs once.
        on_terminal = "SLURM_PTY_PORT" in os.environ and any(map(os.isatty, range(3)))
        typed = on_terminal and os.environ.get("SLURM_TASK_PID") != str(os.getpid())
        return int(os.environ.get("SLURM_STEP_NUM_TASKS") or 1) > 1 and not typed

    @property
    def main_address(self) -> str:
        return os.environ.get("MASTER_ADDR") or self.resolve_root_node_address(os.environ["SLURM_STEP_NODELIST"])

    def world_size(self) -> int:
        return int(os.environ["SLURM_STEP_NUM_TASKS"])

    def ranks(self) -> Ranks:
        spread = os.environ["SLURM_STEP_TASKS_PER_NODE"]  # such as 4(x2), or 4(x2),3
        if "," in spread:
            raise SpecDecError(f"SLURM has spread the tasks unevenly over the nodes: {spread}. Set --ntasks-per-node.")
        per_node = int(spread.partition("(")[0])
        return Ranks(
            self.global_rank(), self.world_size(), per_node, local_rank=self.local_rank(), node=self.node_rank()
        )


class Joined(LightningEnvironment):
    """Tells a Trainer that its ranks are running and joined, whatever started them."""

    def __init__(self, ranks: Ranks) -> None:
        super().__init__()
        self.ranks = ranks

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def world_size(self) -> int:
        return self.ranks.size

    def global_rank(self) -> int:
        return self.ranks.rank

    def local_rank(self) -> int:
        return self.ranks.local_rank

    def node_rank(self) -> int:
        return self.ranks.node

    def teardown(self) -> None:
        """Lightning's would take WORLD_SIZE out of the environment, which is the launcher's."""
