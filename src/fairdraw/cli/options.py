"""Options that mean the same in every command."""

from typing import Annotated

from typer import Argument, Option

ModelName = Annotated[
    str,
    Argument(
        metavar="MODEL", help="A run folder, or a diffusers DDPM checkpoint's folder or hub name."
    ),
]
LanguageModelName = Annotated[
    str, Argument(metavar="MODEL", help="A causal language model's folder or hub name.")
]
AsJson = Annotated[bool, Option("--json", help="Print each result as a line of JSON.")]
Device = Annotated[str | None, Option(help="Such as cpu or cuda:1. Default: the best present.")]
Force = Annotated[bool, Option("--force", help="Replace existing output.")]
Guidance = Annotated[
    float | None, Option(help="Classifier-free guidance scale; 1 is none. Default: the model's.")
]
NetworkCalls = Annotated[int | None, Option(help="Network calls per sample.")]
SamplerName = Annotated[
    str,
    Option(
        help="auto, calibrated, multistep, ddim, ddpm, sde or ode; for masked tokens random, "
        "confident or remask."
    ),
]
Precision = Annotated[str, Option(help="float32, or for a GPU float16 or bfloat16.")]

AdapterName = Annotated[
    str | None, Option("--adapter", metavar="DIR", help="A LoRA adapter's folder or hub name.")
]
Temperature = Annotated[float | None, Option(help="0 is greedy. Default: the model's, or 1.")]
TopK = Annotated[int | None, Option(help="0 is off. Default: the model's, or 0.")]
TopP = Annotated[float | None, Option(help="1 is off. Default: the model's, or 1.")]
MinP = Annotated[float | None, Option(help="0 is off. Default: the model's, or 0.")]
RepetitionPenalty = Annotated[float | None, Option(help="1 is off. Default: the model's, or 1.")]
Raw = Annotated[bool, Option("--raw", help="Use no chat template.")]
System = Annotated[str | None, Option(help="A system message.")]
Draft = Annotated[
    str, Option(help="auto, none, lookup, or a smaller model with the same tokenizer.")
]
Weights = Annotated[str, Option(help="stored, or int8, which is faster and changes the law.")]
