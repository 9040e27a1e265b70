"""For each kind of feedback, the object that predicts, lists, explains and judges for a fit."""
