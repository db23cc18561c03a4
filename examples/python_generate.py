"""Typed columns for a pandas frame: python examples/python_generate.py [MODEL]

The sample messages are model-written.
"""

import sys
from typing import Literal

import pandas as pd
from pydantic import BaseModel, Field

import batchgen

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct"


class Ticket(BaseModel):
    product: str = Field(max_length=30, description="The thing that the customer bought")
    problem: Literal["broken", "late", "overcharged"]


tickets = pd.DataFrame(
    {
        "message": [
            "My kettle arrived broken, with a crack down one side.",
            "The desk lamp that I ordered is three weeks late.",
            None,
            "I was overcharged for the toaster: you took the money twice.",
        ]
    },
    index=pd.Index([101, 102, 103, 104], name="ticket"),
)

answers = batchgen.generate(
    tickets,
    model=MODEL,
    prompt="{{ message }}",
    schema=Ticket,
    examples=[
        {
            "input": {"message": "Where is my sofa? It is late."},
            "output": Ticket(product="sofa", problem="late"),
        },
        {"input": {"message": "The fan came in pieces."}, "output": Ticket(product="fan", problem="broken")},
    ],
)
print(answers.to_pandas()[["product", "problem", "_status"]])
