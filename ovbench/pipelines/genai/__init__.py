"""What every pipeline of OpenVINO GenAI needs, whatever its model."""
