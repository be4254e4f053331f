# Swirl: smooth abstract pictures of 512 by 512. Run it as FOLDER --deploy swirl.
version: 1
stages:
  - stage_id: 0
    kind: paint
    supersampling: 2
    default_sampling_params:
      width: 512
      height: 512
