"""Taking the innermost torch function mode off its stack for a while, at the least cost."""

import torch

depth = torch._C._len_torch_function_stack
mode_at = torch._C._get_function_stack_at
pop = torch._C._pop_torch_function_stack
push = torch._C._push_on_torch_function_stack
