# Made by `cargo xtask generate`.
expression: "['NetworkLinkProblem', 'PCIeProblem', 'PodSandboxProblem', 'OperatorAlert', 'RebootRecommended', 'GPUProblem', 'KernelProblem', 'StorageProblem', 'MemoryProblem']"
