"""Adapters for trainers: LeRobot, openpi, Accelerate and Lightning."""
