"""Adapters for trainers: LeRobot, Lightning and openpi."""
