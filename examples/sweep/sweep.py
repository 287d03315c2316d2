"""A Hydra program over modelzoo's config groups.

python examples/sweep/sweep.py --multirun model=tiny-llama,tiny-mixtral sampling.temperature=0,1
"""

import hydra
import torch
from omegaconf import DictConfig

from modelzoo import Engine


@hydra.main(config_path=".", config_name="sweep", version_base="1.3")
def main(cfg: DictConfig) -> None:
    torch.manual_seed(cfg.seed)
    model = hydra.utils.instantiate(cfg.model)
    (result,) = Engine(model, **cfg.engine).generate(list(cfg.prompt), **cfg.sampling)
    print(f"{model.config.model_type} at temperature {cfg.sampling.temperature}: {result.token_ids}")


if __name__ == "__main__":
    main()
