"""SBX, which has no state-dependent exploration."""

import sbx
import zoo

zoo.train(sbx, without=("use_sde", "sde_sample_freq"))
