"""From runs to an OpenVINO model, and to a Kaggle bundle."""
