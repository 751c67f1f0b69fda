"""Record a training step of GPT-2 on a GPU: `record_model.py data/recorded/model.json.gz`.

It needs transformers, and prints the profile's totals beside those of PyTorch's own tools.
"""

import sys

import torch
import transformers
from torch.autograd import DeviceType

import labkit
from labkit import units
from labkit.profiles import capture

torch.manual_seed(0)
model = transformers.GPT2LMHeadModel(transformers.GPT2Config()).to("cuda", torch.bfloat16)
tokens = torch.randint(model.config.vocab_size, (8, 1024), device="cuda")


def gpt2_training_step() -> None:
    model(tokens, labels=tokens).loss.backward()
    model.zero_grad()


# The very profiler that labkit reads, so that both totals are of the same call.
profilers, trace = [], capture._trace
capture._trace = lambda *given: profilers.append(trace(*given)) or profilers[-1]
for _ in range(3):
    gpt2_training_step()
torch.cuda.reset_peak_memory_stats()
labkit.profile(gpt2_training_step, warmup=0).save(sys.argv[1])
peak_bytes = torch.cuda.max_memory_allocated()

profile = labkit.read_profile(sys.argv[1])
averages = (each for each in profilers[0].key_averages() if not each.is_user_annotation)
kernels = [each for each in averages if each.device_type == DeviceType.CUDA]
streams = profile.timeline.lanes.query("kind == 'stream'")
print(torch.cuda.get_device_name(), "torch", torch.__version__)
print("device time, µs:", profile.total, sum(each.self_device_time_total for each in kernels))
print("kernels and copies:", streams["spans"].sum(), sum(each.count for each in kernels))
print("peak bytes:", profile.memory.peak_bytes, peak_bytes, f"({units.size(peak_bytes)})")
print(profile.timeline, profile.ops.head()[["name", "calls", "self"]], sep="\n")
