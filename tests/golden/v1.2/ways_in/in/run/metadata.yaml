rosbag2_bagfile_information:
  compression_format: ''
  compression_mode: ''
  custom_data: null
  duration:
    nanoseconds: 290000000
  files:
  - duration:
      nanoseconds: 290000000
    message_count: 39
    path: run.mcap
    starting_time:
      nanoseconds_since_epoch: 1780000000001000000
  message_count: 39
  relative_file_paths:
  - run.mcap
  ros_distro: rosbags
  starting_time:
    nanoseconds_since_epoch: 1780000000001000000
  storage_identifier: mcap
  topics_with_message_count:
  - message_count: 30
    topic_metadata:
      name: /joint_states
      offered_qos_profiles: []
      serialization_format: cdr
      type: sensor_msgs/msg/JointState
      type_description_hash: 
        RIHS01_a13ee3a330e346c9d87b5aa18d24e11690752bd33a0350f11c5882bc9179260e
  - message_count: 6
    topic_metadata:
      name: /wrist/image_raw
      offered_qos_profiles: []
      serialization_format: cdr
      type: sensor_msgs/msg/Image
      type_description_hash: 
        RIHS01_d31d41a9a4c4bc8eae9be757b0beed306564f7526c88ea6a4588fb9582527d47
  - message_count: 3
    topic_metadata:
      name: /top/compressed
      offered_qos_profiles: []
      serialization_format: cdr
      type: sensor_msgs/msg/CompressedImage
      type_description_hash: 
        RIHS01_15640771531571185e2efc8a100baf923961a4d15d5569652e6cb6691e8e371a
  version: 9
