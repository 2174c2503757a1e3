apiVersion: v2
name: node-health
description: Hears from the kernel that a node is broken, and says so on its Node
type: application
version: 0.1.0
appVersion: 0.1.0
