"""Adapters for trainers: LeRobot and openpi."""
