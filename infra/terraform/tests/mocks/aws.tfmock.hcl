# A region with three zones, of which b and d offer every type, and every type is a p4d.24xlarge.

mock_data "aws_region" {
  defaults = { region = "us-east-1" }
}

mock_data "aws_partition" {
  defaults = { partition = "aws", dns_suffix = "amazonaws.com" }
}

mock_data "aws_caller_identity" {
  defaults = { account_id = "123456789012" }
}

mock_data "aws_availability_zones" {
  defaults = {
    names    = ["us-east-1a", "us-east-1b", "us-east-1d"]
    zone_ids = ["use1-az3", "use1-az1", "use1-az2"]
  }
}

mock_data "aws_ec2_instance_type_offerings" {
  defaults = { locations = ["us-east-1d", "us-east-1b"] }
}

mock_data "aws_ec2_instance_type" {
  defaults = {
    default_vcpus                  = 96
    memory_size                    = 1179648
    gpus                           = [{ count = 8, manufacturer = "NVIDIA", memory_size = 40960, name = "A100" }]
    efa_supported                  = true
    efa_maximum_interfaces         = 4
    maximum_network_cards          = 4
    supported_placement_strategies = ["cluster", "partition", "spread"]
  }
}

mock_data "aws_ssm_parameter" {
  defaults = { value = "ami-0123" }
}

mock_resource "aws_batch_compute_environment" {
  defaults = { arn = "arn:aws:batch:us-east-1:123456789012:compute-environment/mock" }
}
