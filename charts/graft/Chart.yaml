apiVersion: v2
name: graft
description: One base model with thousands of LoRA adapters. Takes the values of LoRAX's chart.
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.27.0-0"
