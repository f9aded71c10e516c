apiVersion: v2
name: tidegate
description: An OpenAI-compatible inference fleet that aborts on disconnect and swaps weights as a transaction
type: application
version: 0.2.0
appVersion: 0.2.0
# The first release in which unhealthyPodEvictionPolicy is on by default.
kubeVersion: ">=1.27.0-0"
keywords: [llm, inference, openai, reinforcement-learning]
