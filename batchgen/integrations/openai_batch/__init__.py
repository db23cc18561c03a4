"""Answers the files of OpenAI's Batch API and `vllm run-batch`, with the planner and engine of any job.

`lines` reads the file, `requests` and `body` check each line, `questions` turns a request's options into a
question, `planning` sets the prompts against the state, and `responses` writes the result. `run` joins them.
"""
