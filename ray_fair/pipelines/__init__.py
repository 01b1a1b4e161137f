"""The planners and stage entry points that connect the methods to the engine."""
